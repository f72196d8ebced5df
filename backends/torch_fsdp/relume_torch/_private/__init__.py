"""Every use of torch's private attributes, so that a new release of torch breaks one place."""
