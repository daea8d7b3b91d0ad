"""The disk tier on a live server, with a real model."""
