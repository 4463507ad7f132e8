"""The function that is minimised: a sum of terms, over all the data and all replicas."""
