"""Settling many doubts at once from a payment provider's report (`records settle`).

A report is a CSV file that lists payments. One of its columns holds a value that the proxy also
has for each request: an order number that it remembered, the key, or the attempt. A doubt whose
value is in exactly one row was paid, and is completed. A doubt whose value is nowhere in the report
was not paid, and may be released. Everything else is left to a person.

Releasing is the dangerous half, since a retry then charges again, and reports have often been
through a spreadsheet that rewrote some of their values. So csv_file.py reads the file and notices
damaged rows, and mentions.py looks for each value in every spelling that it might have been given.
plan.py chooses an action for each doubt, and cli/records_settle.py carries the plan out.
"""
