-- wrk's script, for one thread. It sorts answers into kinds, and judge.py decides which count.
-- An answer is sound if it has the right status and is, to the byte, the one for an open request.

local STRIDE = 2654435761 -- a prime, so that replays visit every stored key, far apart
local threads, open = {}, {}
local callers, bodies = {}, {}
local key_format, reference_format, series, stored, status, answer_format, head_format
local number = 0
sent, forwarded, replayed, unsound = 0, 0, 0, 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  key_format, answer_format, status = args[1], args[2], tonumber(args[3])
  series, stored, number = tonumber(args[4]), tonumber(args[5]), tonumber(args[6])
  for caller in io.lines(args[7]) do
    table.insert(callers, caller)
  end
  for body in io.lines(args[8]) do
    local before_key, after_key = body:match("^(.*)<key>(.*)$")
    table.insert(bodies, { before_key, after_key })
  end
  reference_format = args[9]
  head_format = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: " .. wrk.headers["Host"]
    .. "\r\nAuthorization: %s\r\nContent-Type: application/json\r\nIdempotency-Key: %s"
    .. "\r\nContent-Length: %d\r\n\r\n"
end

function request()
  number = stored > 0 and (number + STRIDE) % stored or number + 1
  local key = key_format:format(series, number)
  local answer = answer_format:format(key)
  open[answer] = (open[answer] or 0) + 1
  sent = sent + 1
  local start, rest = unpack(bodies[number % #bodies + 1])
  local reference = reference_format:format(series, number)
  local caller = callers[number % #callers + 1]:format(series, number)
  return head_format:format(caller, key, #start + #reference + #rest) .. start .. reference .. rest
end

function response(got, headers, body)
  local waiting = open[body]
  if got ~= status or not waiting then
    unsound = unsound + 1
    return
  end
  open[body] = waiting > 1 and waiting - 1 or nil
  if (headers["Idempotent-Replayed"] or headers["idempotent-replayed"]) == "true" then
    replayed = replayed + 1
  else
    forwarded = forwarded + 1
  end
end

function done(summary, latency)
  local thread, errors = threads[1], summary.errors
  print(string.format(
    '{"seconds": %f, "tally": {"sent": %d, "forwarded": %d, "replayed": %d, "failed": %d}, '
      .. '"latency_ms": {"p50": %f, "p90": %f, "p99": %f}}',
    summary.duration / 1e6,
    thread:get("sent") - 1, -- wrk asks for one request only to check its form
    thread:get("forwarded"),
    thread:get("replayed"),
    thread:get("unsound") + errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50) / 1e3,
    latency:percentile(90) / 1e3,
    latency:percentile(99) / 1e3
  ))
end
