from repromatrix.run.outputs import Log


def test_one_stream_never_lands_inside_a_line_of_the_other():
    log = Log()
    log.write(b'  File "a.py", line 3', is_stdout=False)
    log.write(b"CUDA error\nstep 2", is_stdout=True)
    log.write(b" in main\n 50%|", is_stdout=False)
    assert log.text() == 'CUDA error\n  File "a.py", line 3 in main\nstep 2\n 50%|'
