"""`serving`"""
