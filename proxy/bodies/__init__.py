"""Reading the bodies of requests and responses.

A retry must be the same request as the first, but a client may serialise it again in another way.
So `fingerprint` hashes what a body means: it rewrites the body in a canonical form, and in the same
pass finds the values that `body:` selectors name. `canonical_json` makes that form for JSON, and
`forms` for queries, URL-encoded forms and multipart bodies. `large_json` feeds a large document to
`canonical_json` a piece at a time, and `sorter` orders the pieces, so that memory stays bounded.
`canonical_xml` reads XML, and `compression` inflates a body before any of them sees it.

Fingerprints are stored with records. A change to a canonical form would make the proxy refuse
honest retries of earlier requests, so the golden vectors in the tests hold every form fixed.

`replays` prepares a stored response for a retry, and `json_paths` finds and sets members of JSON.

All of this is plain synchronous code. `pool` decides where it runs, so that a large body does not
block the event loop.
"""
