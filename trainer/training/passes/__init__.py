"""From batches to gradients."""
