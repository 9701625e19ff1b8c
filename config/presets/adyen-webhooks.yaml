# Adyen's standard webhooks, as JSON: each reaches an endpoint of yours until it answers 2xx, and
# then no more. With no routes of yours, every POST with a notification is taken for one.
#
# Checked against Adyen's page on retries, and others' quotations of its rule for duplicates and of
# a dispute's event. Not checked: deliveries from the service itself, and that a JSON delivery holds
# one item, which is all that is read. Other JSON and forms pass unguarded. SOAP is not supported.
defaults:
  methods: [POST]
  key: body:notificationItems.0.NotificationRequestItem.pspReference
  required: false
  scope: []  # there is one sender; your backend checks its signature
  unique_keys: never
  namespace:
    - host:name
    - path:**
    - query:**
    - body:notificationItems.0.NotificationRequestItem.eventCode
    # Adyen would call these duplicates, and have you use the later. So they must arrive.
    - body:notificationItems.0.NotificationRequestItem.success
    - body:notificationItems.0.NotificationRequestItem.merchantAccountCode
    - body:notificationItems.0.NotificationRequestItem.originalReference
    - body:notificationItems.0.NotificationRequestItem.additionalData.disputeStatus
  compare: none  # eventDate and other members may differ in a duplicate
  ttl: 30d  # for so long Adyen retries
  store_statuses: [2xx]
  store_reported_work: false
  doubt_statuses: []
  on_doubt: retry  # the sender's retry is the only way that the event will ever arrive
