"""What a light tenant notices of each heavy caller, and how two busy tenants share a worker."""
