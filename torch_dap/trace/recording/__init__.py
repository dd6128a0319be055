"""What runs inside the recorded program, behind `recorder.Recorder`."""
