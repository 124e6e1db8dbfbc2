"""Fine-tuning for classification, multi-label classification and regression."""
