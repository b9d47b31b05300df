"""The side tools, each with its own output. Nothing but `cli` imports them."""
