"""A FastAPI service: a token issuer, payments in several styles, webhooks, and providers."""

import os
import time
import uuid
from typing import Annotated
from xml.etree import ElementTree

import graphql
import jwt
import stripe
from cryptography.hazmat.primitives.asymmetric import rsa
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from tests.stacks.apps.ledger import BankTimeout, Declined, Ledger

ISSUER = "https://id.example"
SIGNING_KEY = rsa.generate_private_key(65537, 2048)
SCHEMA = graphql.build_schema("""
    type Charge { id: ID!, receiptUrl: String }
    type Query { charges(order: String!): [Charge!]! }
    type Mutation { pay(order: String!, key: ID): Charge }
""")

SOAP = (
    '<soap:Envelope xmlns:soap="http://schemas.xmlsoap.org/soap/envelope/">'
    "<soap:Body>{}</soap:Body></soap:Envelope>"
)

ledger = Ledger(os.environ["STACK_FOLDER"])
app = FastAPI()
app.add_middleware(
    CORSMiddleware,
    allow_origin_regex=r"http://127\.0\.0\.1:\d+",
    allow_methods=["POST"],
    allow_headers=["Authorization", "Idempotency-Key"],
    allow_credentials=True,
)


def subject(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    try:
        key = SIGNING_KEY.public_key()
        return jwt.decode(bearer.credentials, key, ["RS256"], audience="payments")["sub"]
    except jwt.InvalidTokenError as error:
        raise HTTPException(401, str(error)) from None


Payer = Annotated[str, Depends(subject)]
Order = Annotated[str, Body(embed=True)]


@app.get("/keys")
def keys():
    key = jwt.algorithms.RSAAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
    return {"keys": [{**key, "kid": "1"}]}


@app.get("/token")
def token(sub: str, lasts_s: int):
    claims = {"iss": ISSUER, "aud": "payments", "sub": sub, "jti": uuid.uuid4().hex}
    return jwt.encode({**claims, "exp": time.time() + lasts_s}, SIGNING_KEY, "RS256", {"kid": "1"})


@app.post("/payments", status_code=201)
def pay(order: Order, payer: Payer, x_request_id: Annotated[str | None, Header()] = None):
    return ledger.charge(order, payer, request_id=x_request_id)


@app.post("/graphql")
def execute(request: dict, payer: Payer):
    def pay(_, order, key=None):
        try:
            return {**ledger.charge(order, payer), "receiptUrl": receipt_url}
        except Declined:
            raise graphql.GraphQLError("Declined", extensions={"code": "CARD_DECLINED"}) from None
        except BankTimeout:
            raise graphql.GraphQLError("The bank did not answer") from None

    def receipt_url(_):
        raise graphql.GraphQLError("Receipts are down")

    document = graphql.parse(request["query"])
    if faults := graphql.validate(SCHEMA, document):
        label = {"extensions": {"code": "GRAPHQL_VALIDATION_FAILED"}}
        return {"errors": [fault.formatted | label for fault in faults]}
    root = {"pay": pay, "charges": lambda _, order: ledger.charges(order)}
    variables = request.get("variables")
    return graphql.execute_sync(SCHEMA, document, root, variable_values=variables).formatted


@app.post("/webhooks/stripe")
async def fulfil(request: Request, stripe_signature: Annotated[str, Header()]):
    payload, secret = (await request.body()).decode(), os.environ["WEBHOOK_SECRET"]
    try:
        stripe.WebhookSignature.verify_header(payload, stripe_signature, secret, tolerance=300)
    except stripe.SignatureVerificationError:
        raise HTTPException(400, "bad signature") from None
    return ledger.charge((await request.json())["data"]["order"], "stripe")


@app.post("/webhooks/orders")
def fulfil_quietly(event: dict):
    try:
        return {"ok": True, **ledger.charge(event["data"]["order"], "stripe")}
    except Declined:
        return {"ok": False}


@app.post("/soap")
async def soap(request: Request):
    order = ElementTree.fromstring(await request.body()).findtext("{*}Body/{*}Pay/{*}Order")
    try:
        status, result = 200, f"<Paid>{ledger.charge(order, 'soap')['id']}</Paid>"
    except (Declined, BankTimeout) as error:
        code = "soap:Client" if isinstance(error, Declined) else "soap:Server"
        status, result = 500, f"<soap:Fault><faultcode>{code}</faultcode></soap:Fault>"
    return Response(SOAP.format(result), status, media_type="text/xml")


@app.post("/pix/payments")
async def pix(request: Request, x_fapi_interaction_id: Annotated[str, Header()]):
    claims = jwt.decode(await request.body(), os.environ["WEBHOOK_SECRET"], ["HS256"])
    signed = jwt.encode(ledger.charge(claims["data"]["order"], "pix"), SIGNING_KEY, "RS256")
    headers = {"X-Fapi-Interaction-Id": x_fapi_interaction_id}
    return Response(signed, 201, headers, "application/jwt")


def transfer(entry):
    failed = ledger.charges(f"returned-{entry['id']}")
    return {**entry, "status": "failed" if failed else "pending"}


@app.post("/transfers", status_code=202)
def accept(order: Order, x_idempotency_attempt: Annotated[str | None, Header()] = None):
    return transfer(ledger.charge(order, "merchant", attempt=x_idempotency_attempt))


@app.get("/transfers")
def transfers(attempt: str):
    return {"data": [transfer(e) for e in ledger.entries() if e.get("attempt") == attempt]}


@app.post("/v2/payments")
def square_pay(payment: dict):
    return {"payment": ledger.charge(payment["reference_id"], "merchant")}


@app.post("/v2/payments/cancel")
def square_cancel(idempotency_key: Annotated[str, Body(embed=True)]):
    ledger.charge(f"void-{idempotency_key}", "merchant")
    return {}


@app.post("/checkout/v71/payments")
def provide(order: Order, request: Request):
    """Like any host behind a shared edge, it answers only to its own name."""
    if request.headers["Host"] != "{}:{}".format(*request.scope["server"]):
        raise HTTPException(421)
    return ledger.charge(order, "merchant")
