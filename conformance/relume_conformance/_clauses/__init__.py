"""One check for each clause of docs/contract.md. `catalogue` lists them."""
