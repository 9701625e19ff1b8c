// A Fastify payment service that never deduplicates. It writes to the ledger of apps/ledger.py.
// An order named `held-…` gets its response only when the test releases it. One named `challenged-…`
// or `coded-…` is created, and then needs 3-D Secure.
import { randomUUID } from "node:crypto";
import { appendFileSync, existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import Fastify from "fastify";

const LONGEST_HOLD_MS = 30_000;
const folder = process.env.STACK_FOLDER;
const running = new Set();
const app = Fastify();

async function hold(order) {
  const until = Date.now() + LONGEST_HOLD_MS;
  while (Date.now() < until && !existsSync(`${folder}/${order}.released`)) await sleep(20);
}

async function pay({ body: { order } }, reply) {
  const mishap = order.split("-")[0];
  if (mishap === "declined") return reply.code(402).send({ code: "CARD_DECLINED" });
  const payment = { id: `pi_${randomUUID()}`, order };
  appendFileSync(`${folder}/ledger`, `${JSON.stringify(payment)}\n`);
  if (mishap === "challenged") return reply.code(402).send({ ...payment, status: "requires_action" });
  if (mishap === "coded") return reply.code(402).send({ ...payment, code: "CHALLENGE_REQUIRED" });
  if (mishap === "held") {
    const work = hold(order);
    running.add(work);
    await work;
    running.delete(work);
  }
  return reply.code(201).send({ ...payment, status: "succeeded" });
}

app.get("/health", async () => ({}));
app.post("/payments", pay);
app.post("/control/payments", pay);

// While it waits here for the running payments, Fastify responds to new requests with its own 503.
app.addHook("preClose", async () => {
  await Promise.all(running);
});
process.once("SIGTERM", () => app.close());

await app.listen({ host: "127.0.0.1", port: Number(process.argv[2]) });
