"""The Trainer factory, the base LightningModule, the optimizer, callbacks and loggers."""
