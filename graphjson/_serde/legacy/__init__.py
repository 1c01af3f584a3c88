"""What people hold instead of a document in format 2.0: format 1.0, plan blobs and logs."""
