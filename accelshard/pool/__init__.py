"""Who may use which device: requests, placement, the ledger of leases, and the queue."""
