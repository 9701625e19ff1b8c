# Deliveries from GitHub: each reaches an endpoint of yours until it answers 2xx, and then no more,
# even if someone asks for a redelivery.
#
# Checked against GitHub's best practices for webhooks: a redelivery keeps its X-GitHub-Delivery.
# And against its page on failed deliveries: GitHub does not redeliver by itself.
# Not checked: deliveries from the service itself, and for how long one can be redelivered.
# A payload may have 25 MB: set limits.request_body to 25MiB.
defaults:
  methods: [POST]
  key: header:X-GitHub-Delivery
  required: false
  scope: []  # there is one sender; your backend checks its signature
  unique_keys: never
  # One event may go to several hooks.
  namespace: [host:name, path:**, query:**, header:X-GitHub-Hook-ID]
  compare: none
  ttl: 7d
  store_statuses: [2xx]
  store_reported_work: false
  doubt_statuses: []
  on_doubt: retry  # a redelivery is the only way that the event will ever arrive
  on_outage: forward  # a delivery that is refused while the database is down would be lost
