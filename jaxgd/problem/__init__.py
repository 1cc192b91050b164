"""What a call asks to minimise: the objective, the data, the start and the settings."""
