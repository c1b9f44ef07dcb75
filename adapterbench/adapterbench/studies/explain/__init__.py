"""`explain`"""
