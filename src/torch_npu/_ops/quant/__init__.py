"""Quantisation ops, and the one quantiser (`dtypes`, `codec`, `scaling`, `mx`, `products`) that all families share."""
