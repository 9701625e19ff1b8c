# Events from Stripe: each reaches an endpoint of yours until it answers 2xx, and then no more.
# With no routes of yours, every POST with an id is taken for one.
#
# Checked against Stripe's page on webhooks. Not checked: deliveries from the service itself.
# Stripe may also describe one fact in two events with different ids; both arrive.
defaults:
  methods: [POST]
  key: body:id
  required: false
  scope: []  # there is one sender; your backend checks its signature
  unique_keys: never
  namespace: [host:name, path:**, query:**]  # one event goes to each endpoint that wants it
  compare: none  # a retry is signed afresh, and its body may differ
  ttl: 30d  # for so long an event can be sent again by hand
  store_statuses: [2xx]
  store_reported_work: false
  doubt_statuses: []
  on_doubt: retry  # the sender's retry is the only way that the event will ever arrive
