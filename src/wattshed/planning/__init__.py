"""Which job runs where and when: a snapshot in, a plan out. No I/O and no clock."""
