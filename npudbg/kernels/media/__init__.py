"""What DVPP computes: the layouts of pictures, VPC, and the codecs."""
