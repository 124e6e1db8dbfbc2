"""Continued pretraining on unlabelled text: DAPT, TAPT and their controls."""
