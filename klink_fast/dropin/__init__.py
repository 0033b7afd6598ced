"""The authors' class names, signatures and state-dict keys, on the fast layers."""
