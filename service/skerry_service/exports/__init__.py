"""The service's numbers in the formats of other tools: Prometheus, spreadsheets and TensorBoard."""
