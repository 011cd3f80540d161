"""The passes, a file each. `attnfast.capture.compiler` runs them in order.

`shared_beams` and `attention` rewrite Dynamo's graph. The others map a Program to a Program.
"""
