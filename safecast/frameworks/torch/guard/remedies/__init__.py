"""The remedies. Each module is a stage: the place where rules with its remedies are matched."""
