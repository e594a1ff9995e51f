"""From a trained model back to a formula, whose module can take the model's place."""
