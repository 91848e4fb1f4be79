"""What the perception recipes share: operators, readers and metrics."""
