"""What the cache did and why: diagnosis, the journal of requests, metrics and the view of the tree."""
