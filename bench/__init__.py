"""`accl bench`: size sweeps of the collectives, beside other libraries and physical limits."""
