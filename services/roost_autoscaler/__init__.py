"""Internal: the autoscaler service, which launches and terminates a cluster's nodes.

`service` follows the log and proposes launches and stops, on which the GCS decides. `reconciler`
carries out what the log then says, through one of the `providers`, which `provider_factory`
chooses. `offline_operations` uses a provider while no cluster runs.
"""
