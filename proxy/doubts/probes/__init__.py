"""Settling doubts by asking the backend whether it has the payment.

prober.py decides which doubt to probe next, and hands it to its route's `RouteProbe` in
evidence.py. That builds the request (queries.py), sends it no faster than the endpoint allows
(endpoints.py), and reads the response (readings.py). It then tests the endpoint with a known
payment or a decoy (controls.py and decoys.py). Only a finding that passes settles the record.
Anything else leaves the doubt open, with a note for operators and a time for the next probe.
"""
