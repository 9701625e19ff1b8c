"""The drill's times, in seconds. They are short, so that one fault outlasts a lease."""

LEASE_S = 1.0
DATABASE_TIMEOUT_S = 1.0
TIMEOUT_S = 2.0
CALLER_TIMEOUT_S = 5.0

# How long a pause, a cut or a frozen link lasts.
SHORTEST_FAULT_S, LONGEST_FAULT_S = 1.3, 2.0

# How far an asynchronous standby is behind when its primary is lost, at most.
LONGEST_LAG_S = 5.0

DEADLINE_S = 3.0
LATE_CHARGE_S = DEADLINE_S + 1.5

# The promise has a limit here, and the drill stays inside it as a deployment must. A request can
# pass its last clock check just before the deadline, be held for a whole fault, and then be charged
# late. A probe may take "not found" for "never" only after all of that.
ABSENT_AFTER_S = LONGEST_FAULT_S + LATE_CHARGE_S + 0.5

# A step back delays the end of every lease and deadline by its size.
STEP_FORWARD_S, STEP_BACK_S = 3600, 5

PATIENCE_S = 90  # for a fault to find a payment, and for a payment to settle
