"""One check for each clause of docs/reference/contract.md. `catalogue` lists them."""
