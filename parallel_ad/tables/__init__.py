"""Reads CSV files and workbooks as people save them. `table.DataTable` runs the steps in order.

Only `files` can be imported without the extra `tables`.
"""
