"""What each release wrote. `test_released.py` holds today's code to it.

format1 is from commit e71145c, format2 from accf4cf, and format3 from c091af4.
"""
