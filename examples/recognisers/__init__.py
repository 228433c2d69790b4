"""Train four face recognisers on a directory of identities, and explain their predictions."""
