"""What each release offered and wrote. `test_released.py` holds today's code to it.

format1 is from commit e71145c, and format2 from accf4cf.
"""
