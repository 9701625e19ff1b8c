"""The words with which payment APIs and reports say how an operation went.

One list serves the backend's responses, probes and reports. A word that is missing here only leaves
a doubt open, but a wrong one can settle it wrongly. So each must mean the same at every provider.
"""

import re
from typing import Literal

Meaning = Literal["done", "pending", "failed", "unpaid"]

STATUS_MEMBERS = ("status", "state")

# Beside the plain words, these are the statuses of Stripe, Adyen, PayPal, Square, Braintree,
# Mollie, Checkout.com and Open Banking. Some are left out on purpose. `refunded` is a success for
# one operation and the undoing of another. `open`, `created` and `accepted` may describe something
# that nobody has tried to pay yet.
#
# An "unpaid" word says that the money is not there, but not whether the operation failed or is
# under way. So it keeps a doubt from being completed, and decides nothing else.
_WORDS: dict[Meaning, str] = {
    "done": """
        succeeded success successful completed complete paid captured settled approved
        authorized authorised partially_captured
        submitted_for_settlement settling settlement_confirmed
        accepted_settlement_completed accepted_credit_settlement_completed accepted_without_posting
        acsc accc
    """,
    "pending": """
        pending processing in_progress requires_action requires_capture payer_action_required
        action_required partial_success partially_succeeded partially_completed
        in_process partially_paid requires_source_action requires_customer_action
        received redirect_shopper identify_shopper challenge_shopper present_to_shopper
        partially_authorised authorizing settlement_pending
        accepted_settlement_in_process acsp pdng
    """,
    "failed": """
        failed failure declined refused rejected denied error canceled cancelled expired
        gateway_rejected processor_declined settlement_declined settlement_failed
        authorization_expired rjct
    """,
    "unpaid": """
        unpaid not_paid unsuccessful incomplete uncaptured blocked abandoned aborted timeout
        timed_out void voided reversed requires_payment_method requires_confirmation
    """,
}
_SEPARATORS = re.compile(r"[\s_-]+")


def plain_word(text: str) -> str:
    """`merchantReference` and `Merchant_Reference` are the same word."""
    return _SEPARATORS.sub("", text).lower()


_MEANINGS = {plain_word(w): meaning for meaning, words in _WORDS.items() for w in words.split()}


def meaning_of_word(word: object) -> Meaning | None:
    return _MEANINGS.get(plain_word(word)) if isinstance(word, str) else None
