"""`calibrate`"""
