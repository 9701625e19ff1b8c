"""What happens to a record once nobody knows whether its payment took effect.

A record is in doubt when the backend's response was lost or says nothing sure, as a 500 does, or
when the proxy that held the claim stopped renewing its lease. By default, retries are refused until
the doubt is settled. Settling it either completes the record with a response to replay, or releases
the key so that a retry is forwarded.

probes/ settles doubts without a person, by asking the backend about the payment. decisions.py
applies the decisions that operators make, and reports/ derives them from a provider's report.
events.py tells the receivers under `notify` when a doubt opens or ends. All of them keep their
state in Postgres, so any proxy can carry on another's work.
"""
