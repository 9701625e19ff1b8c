// Calls to the API. Addresses are relative, so the console also works under a gateway's prefix.

const TIMEOUT_MS = 20_000;
const LARGEST_PAGE = 1000;

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

/** A call that failed. `status` is 0 if the API itself did not respond, so the result is unknown. */
export class ApiError extends Error {
  constructor(status, detail, code, decided) {
    super(detail);
    Object.assign(this, { status, code, decided });
  }
}

export async function call(path, body) {
  let response, answer;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      // Under single sign-on there is no token: the gateway adds the credential.
      headers: { "Content-Type": "application/json", ...(token.get() && { Authorization: `Bearer ${token.get()}` }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    answer = await response.json();
  } catch {
    // A sign-on gateway refuses with a page of its own, and the request then never reached the API.
    if (response?.status === 401) throw new ApiError(401, "admin.jwt: the gateway refused the request");
    throw new ApiError(0, "The proxy does not answer.");
  }
  if (response.status >= 500 && !answer.code) throw new ApiError(0, `A gateway answered ${response.status}.`);
  if (!response.ok) throw new ApiError(response.status, answer.detail ?? response.statusText, answer.code, answer.decided);
  return answer;
}

/** The first `count` items of a listing, however many pages that takes. */
export async function list(path, member, filter, count) {
  const items = [];
  let cursor = "";
  do {
    const limit = Math.min(count - items.length, LARGEST_PAGE);
    const page = await call(`${path}?${new URLSearchParams({ ...filter, limit, cursor })}`);
    items.push(...page[member]);
    cursor = page.next;
  } while (cursor && items.length < count);
  return { items, hasMore: Boolean(cursor) };
}
