"""What the configuration says about a request. Nothing here touches the database.

A `Rule` (rule.py) is one route with all its fields. It is the same pydantic model that reads the
YAML, so a field is declared once, with its default and the description that the reference shows.
Its nested sections, such as `probe` and `outcomes`, are models too.

A request meets its rule in these steps:

1. routing.py picks the rule by method and path (paths.py), and route_tables.py adds the key
   schemes that earlier versions of the file had for that request.
2. keys.py finds the key, through the selectors that name values in a request (selectors.py).
3. identity.py works out who is calling, and so the id of the record. tokens.py verifies a JWT.
   callers.py tells apart two callers who have the same id, and accounts.py recognises one caller
   who has two.
4. remembered.py picks the values that are kept with the record, for probes and operators.
5. Once the backend has responded, classify.py says whether to store, free or doubt.
"""
