"""What people read: tables for a terminal, and pages with charts."""
