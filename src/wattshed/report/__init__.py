"""What people read: tables for a terminal, and pages with charts.

The forms       table, page, charts, and a scrape for Prometheus
The queue now   jobs/, devices, plans
A live view     a board, which a feed keeps fresh in a cache; top/ draws it, and so does `web`
What was used   accounts, written out by statements
Its page        history_page, from the parts in energy_page: timeline, power_chart, time_axis
"""
