"""Changes to pipelines and catalogues while they serve: stored, and then made on every worker."""
