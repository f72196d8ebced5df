"""Configuration objects: those of OmegaConf, and pydantic's models."""
