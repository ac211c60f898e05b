"""`accl bench report`: every comparison that this machine allows, as tables and plots."""
