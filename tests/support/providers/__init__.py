"""What the tests of providers share."""
