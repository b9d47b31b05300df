"""`explain`: reading anyone's log or bug report."""
