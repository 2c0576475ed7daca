"""What commands show: pages for people, and JSON."""
